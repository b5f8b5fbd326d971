from tests.support import run_cli


def test_parameters_have_unescaped_public_names():
    page = run_cli("methods", "oscmfh", "rohlse", "--format", "markdown").stdout
    assert "update_old=false" in page and "lambda_" not in page and "\\_" not in page


def test_overview_and_variant_note_state_code_refresh():
    lines = run_cli("methods", "--format", "markdown").stdout.splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:])
    refreshes = {row[0]: row[header.index("Refreshes codes")] for row in rows[: rows.index([])]}
    assert (refreshes["oscmfh"], refreshes["lemon"]) == ("yes", "no")
    assert [line.split()[2] for line in lines if "it does not refresh" in line][:1] == ["oscmfh-u:"]

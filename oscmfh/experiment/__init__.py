"""The stages of an experiment, up to its report. `oscmfh.api.pipeline` connects them.

load_config → load_dataset → build_plan → execute_runs → score_runs → load_results → write_report
(loading)     (datasets)     (planning)   (runner)       (scoring)    (results)      (api.reporting)
"""

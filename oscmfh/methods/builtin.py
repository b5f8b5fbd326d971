"""The names of the built-in methods and their variants. Register a new method with one line here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BUILT_IN = {
    "ocmh": "online.ocmh:OCMH",
    "ocmfh": "online.ocmfh:OCMFH",
    "olsh": "online.olsh:OLSH",
    "fomh": "online.fomh:FOMH",
    "oash": "online.oash:OASH",
    "doch": "online.doch:DOCH",
    "oscmfh": "online.oscmfh:OSCMFH",
    "lemon": "online.lemon:LEMON",
    "rohlse": "online.rohlse:ROHLSE",
    "ohpkl": "online.ohpkl:OHPKL",
    "docmh": "online.docmh:DOCMH",
    "ocean": "online.ocean:OCEAN",
    "ochmm": "online.ochmm:OCHMM",
    "mesh": "online.mesh:MESH",
    "cmfh": "batch.cmfh:CMFH",
    "scm": "batch.scm:SCM",
    "fsh": "batch.fsh:FSH",
    "sdmfh": "batch.sdmfh:SDMFH",
    "gsfh": "batch.gsfh:GSFH",
    "lcmfh": "batch.lcmfh:LCMFH",
    "dsmfh": "batch.dsmfh:DSMFH",
    "mesh-net": "batch.mesh_net:MESHNet",
}


@dataclass(frozen=True)
class Variant:
    """A named method with preset parameter values."""

    name: str
    method: str
    title: str
    parameters: Mapping[str, Any] = field(default_factory=dict)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("oscmfh-s", "oscmfh", "OSCMFH-S", {"specific": False}),
        Variant("oscmfh-u", "oscmfh", "OSCMFH-U", {"update_old": False}),
        Variant("mesh-frozen", "mesh", "MESH-frozen", {"frozen": True}),
        # ROHLSE's release has settings for three datasets. Those for MIRFlickr are the defaults.
        Variant(
            "rohlse-nuswide",
            "rohlse",
            "ROHLSE-NUS",
            {"alpha": 0.01, "beta": 100.0, "gamma": 1.0, "lambda_": 0.001, "iterations": 15},
        ),
        Variant(
            "rohlse-iapr",
            "rohlse",
            "ROHLSE-IAPR",
            {"alpha": 0.01, "beta": 100.0, "gamma": 0.001, "lambda_": 0.1, "iterations": 10},
        ),
        Variant("dsmfh-kernel", "dsmfh", "DSMFH-kernel", {"kernel": True}),
    )
}

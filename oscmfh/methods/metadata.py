"""Method metadata: title, citation and the provenance of the implementation."""

from dataclasses import dataclass
from enum import Enum


class Basis(Enum):
    """The provenance of an implementation. Tables mark the last two, which are not the original method."""

    OWN = "this project's own method"
    EQUATIONS = "the paper's equations"
    CODE = "the authors' released code"
    ADAPTED = "the authors' released code, adapted"
    RECONSTRUCTION = "a reconstruction from descriptions, not the authors' code or equations"
    STAND_IN = "a stand-in of our own: no description of the method was found, so this is no reproduction"


@dataclass(frozen=True)
class About:
    """The metadata of a method, shown in tables and by `oscmfh methods`.

    Args:
        title: The method's name in tables.
        citation: The reference to the publication.
        basis: The provenance of the implementation, as a `Basis`.
        supervised: Whether training requires labels.
        departures: One sentence for each deviation of the implementation from its source.
    """

    title: str
    citation: str
    basis: Basis
    supervised: bool = True
    departures: tuple[str, ...] = ()

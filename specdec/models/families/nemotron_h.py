"""Nemotron-H."""

from specdec.models.families.base import Family

FAMILIES: dict[str, tuple[str, type[Family]]] = {}

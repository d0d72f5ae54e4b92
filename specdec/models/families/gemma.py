"""Gemma 3 and 4, as text models."""

from specdec.models.families.base import Family

FAMILIES: dict[str, tuple[str, type[Family]]] = {}

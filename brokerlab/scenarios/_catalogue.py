"""Finds scenarios by name."""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from brokerlab.errors import InputError
from brokerlab.trials.scenario import Scenario, Variant

_FIRST = ("ordering", "late-reader", "crash", "poison")


@cache
def catalogue() -> dict[str, Scenario]:
    names = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name[0] != "_"]
    found = [importlib.import_module(f"brokerlab.scenarios.{name}").scenario for name in names]
    found.sort(key=lambda each: _FIRST.index(each.name) if each.name in _FIRST else len(_FIRST))
    return {each.name: each for each in found}


def select(names: Sequence[str], *, everything: bool = False) -> list[Variant]:
    """The named variants, where a scenario's name stands for all of its own. With no name, the quick ones."""
    known = catalogue()
    every = [variant for scenario in known.values() for variant in scenario.variants.values()]
    chosen = [variant for variant in every if everything or (variant.quick and not names)]
    for name in names:
        scenario, _, variant = name.strip().partition(":")
        if scenario not in known:
            raise InputError(f"unknown scenario {scenario!r}: choose from {', '.join(known)}")
        variants = known[scenario].variants
        if variant and variant not in variants:
            raise InputError(f"{scenario} has no variant {variant!r}: choose from {', '.join(variants)}")
        chosen += [variants[variant]] if variant else variants.values()
    return list({variant.title: variant for variant in chosen}.values())

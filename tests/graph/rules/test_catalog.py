"""Every rule has a name, shows what it turns into what, and belongs to a pass."""

import importlib
import pkgutil
import re

import pytest

from fastnorm.graph import rules
from fastnorm.graph.passes import attention, caches
from fastnorm.graph.passes.rewrite import Rule

RULES = [rule for rules_of_pass in (*rules.PASSES, attention.RULES, caches.RULES) for rule in rules_of_pass]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_rule_has_a_name_and_shows_its_before_and_after(rule):
    assert re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)+", rule.name)
    assert re.fullmatch(r"\S.*\.\n\n *Before: \S.*\n *After: \S.*\n *", rule.build.__doc__)


def test_every_rule_is_in_one_pass_under_a_name_of_its_own():
    names = [module.name for module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")]
    modules = [attention, caches, *map(importlib.import_module, names)]
    defined = {value for module in modules for value in vars(module).values() if isinstance(value, Rule)}
    assert defined == set(RULES)
    assert len({rule.name for rule in RULES}) == len(RULES)

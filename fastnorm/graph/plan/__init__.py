"""Turns a finished graph into a plan that runs."""

from fastnorm.graph.plan.exact import ExactPlan
from fastnorm.graph.plan.native import Plan

__all__ = ["ExactPlan", "Plan"]

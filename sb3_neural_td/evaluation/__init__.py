"""The value of a fixed policy, from an env or from logs."""

from sb3_neural_td.evaluation.ranking import Comparison, Difference, compare
from sb3_neural_td.evaluation.result import Evaluation
from sb3_neural_td.evaluation.single import evaluate

__all__ = ["Comparison", "Difference", "Evaluation", "compare", "evaluate"]

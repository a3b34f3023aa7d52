"""How good a fixed policy is, from an env or from logs."""

from sb3_neural_td.evaluation.callback import NeuralTDEvalCallback
from sb3_neural_td.evaluation.comparison import Comparison, Difference
from sb3_neural_td.evaluation.ranking import compare
from sb3_neural_td.evaluation.result import Evaluation, Measurement
from sb3_neural_td.evaluation.single import evaluate

__all__ = ["Comparison", "Difference", "Evaluation", "Measurement", "NeuralTDEvalCallback", "compare", "evaluate"]

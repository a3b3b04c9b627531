"""Model-written candidates whose right verdict is known, each as a KernelBench solution file for a small problem."""

from planted.building import Planted
from planted.problems import PROBLEMS
from planted.right import RIGHT
from planted.wrong import WRONG

__all__ = ["PROBLEMS", "RIGHT", "WRONG", "Planted"]

"""The result of a fit: its tables, its predictions, and the ways to take it elsewhere."""

from fastglm.model.model import Model
from fastglm.model.models import Models, load

__all__ = ["Model", "Models", "load"]

"""How well a model predicts: the evaluation, its plots and the report."""

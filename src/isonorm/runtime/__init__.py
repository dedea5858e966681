"""Runs any operation: the plan cache, `torch.library` operators, autograd and DTensor."""

"""Plug-ins for inference engines and for torch.distributed."""

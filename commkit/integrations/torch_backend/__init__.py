"""The torch.distributed backend "commkit"."""

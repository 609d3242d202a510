"""Inspect, call and split any `nn.Module`."""

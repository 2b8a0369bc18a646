"""The parts of a fused op: a source, an epilogue and a quantiser."""

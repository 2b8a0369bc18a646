"""The ops' examples, for explain, prepare, calibration, the conformance suite and the commands."""

"""What tests of a node print: `dcgmi diag`, nccl-tests and nvbandwidth."""

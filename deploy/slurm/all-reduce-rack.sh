#!/bin/sh
# A rack_command for Rackward: one all-reduce over every GPU of the job's nodes.
# It needs nccl-tests built with MPI=1, and Slurm's PMIx plugin. The job has none of a login's variables,
# so set PATH and LD_LIBRARY_PATH here if they are needed.
set -eu

# One rank for each GPU. Only large messages show the bandwidth of the links.
exec srun --mpi=pmix --ntasks-per-node="$SLURM_GPUS_ON_NODE" --kill-on-bad-exit \
    all_reduce_perf -b 1G -e 8G -f 2 -g 1

// Jobs as Python's tuples (see fastnoise/_backends/job.py), and the calls that run a job.
#pragma once

#include "../cpu/ieee.h"
#include "../plan/planner.h"
#include "api.h"

namespace fastnoise {

// Sets a Draw's constants from a Job's tuple of them. False after an error.
bool read_constants(PyObject* tuple, u32 op, Dtype, Draw&);

PyObject* job_tuple(const Job&, PyObject* constants);

const Path& path_at(PyObject* index);  // In `cpu_paths()`.

// These two change the Draw's `keys` and `to_input` to suit the job.
void run_on_cpu(const Path&, const Job&, Draw&, int threads);

// Calls a back end's Kernel. One from `cuda_kernel` needs no tuples. False after an error.
bool run_kernel(PyObject* kernel, const Job&, Draw&);

}  // namespace fastnoise

from fastnoise._backends.job import DTYPES, TRAITS, Dim, Job


def extents(job, keys):
    """The (address, bytes) of all that a job may touch, and no more."""
    job = Job._make(job)  # The shortcut passes plain tuples.
    dtype = DTYPES[job.dtype]

    def reach(field):
        return 1 + sum((dim.size - 1) * getattr(dim, field) for dim in map(Dim._make, job.dims))

    counts = [reach("out")] if job.dims else job.spans[2::3]
    found = [(at, n * dtype.itemsize) for at, n in zip(job.spans[::3], counts, strict=True)]
    reaches = [reach("first_operand"), reach("second_operand")] if job.dims else [counts[0]] * 2
    types = TRAITS[job.op].operand_types(job.dtype)
    optional = [(job.operands[k], reaches[k] * each.itemsize) for k, each in enumerate(types)]
    optional.append((keys and keys + 24 * job.row, reach("key") * 24))
    if TRAITS[job.op].has_terms:
        optional.append((job.constants[0], 16 * (1 + job.constants[1])))
    # An input may be the output itself.
    return found + [extent for extent in optional if extent[0] and extent not in found[:1]]

"""Every private name of torch's and every walk of the call stack, behind plain questions."""

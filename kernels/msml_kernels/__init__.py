"""The inner loop of a linear head, and the Stiefel geometry around it, as fast batched operations.

Letters, throughout: n ways, s support images, q queries, d features, T inner steps, m = n + s.
"""

from msml_kernels.backends import head_backend
from msml_kernels.head import adapt_head
from msml_kernels.polar_factor import polar
from msml_kernels.reference import QUERY_TERMS
from msml_kernels.stiefel import stiefel_project

__all__ = ["QUERY_TERMS", "adapt_head", "head_backend", "polar", "stiefel_project"]

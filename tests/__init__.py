from tests.kernels import import_kernels

import_kernels()

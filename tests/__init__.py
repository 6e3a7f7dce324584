from tests.support.kernels import import_kernels

import_kernels()

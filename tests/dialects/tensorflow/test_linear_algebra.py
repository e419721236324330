import itertools

import numpy as np
import tensorflow as tf
import torch
from support.op_harness import case, floats, normal, op_test

from tensorferry.runtime.common.linear_algebra import cholesky

FLAGS = list(itertools.product((True, False), repeat=2))
SINGULAR = floats([[1, 2], [2, 4]])
INDEFINITE_THEN_DEFINITE = floats([[[1, 2], [2, 1]], [[4, 99], [1, 3]]])


def regular(*batch):
    return normal(*batch, 3, 3) + 4 * np.eye(3, dtype=np.float32)


def positive(*batch):
    x = regular(*batch)
    return x @ x.swapaxes(-1, -2)


# Singular vectors and eigenvectors are defined only up to a factor of size 1.
def svd_product(x):
    s, u, v = tf.raw_ops.Svd(input=x)
    return s, tf.abs(u), tf.matmul(u * s[..., None, :], v, adjoint_b=True)


def eigenvector_sizes(x):
    e, v = tf.raw_ops.SelfAdjointEigV2(input=x)
    return e, tf.abs(v)


# Where it fails, TensorFlow leaves the upper triangle unset.
def lower_cholesky(x):
    return tf.linalg.band_part(tf.raw_ops.Cholesky(input=x), -1, 0)


def test_a_cholesky_factor_is_triangular_even_where_it_fails():
    assert cholesky(torch.from_numpy(INDEFINITE_THEN_DEFINITE))[:, 0, 1].tolist() == [0, 0]


test_op = op_test(
    case("Cholesky", input=positive(2)),
    case(lower_cholesky, x=INDEFINITE_THEN_DEFINITE),
    *(case(op, input=regular(2)) for op in ("MatrixDeterminant", "LogMatrixDeterminant", "MatrixInverse")),
    *(case(op, input=SINGULAR).but(gradient=False) for op in ("MatrixDeterminant", "LogMatrixDeterminant")),
    *(case(op, input=normal(2, 0, 0)) for op in ("MatrixDeterminant", "MatrixInverse", "Cholesky", "Lu")),
    case("MatrixInverse", input=regular(), adjoint=True),
    *(case(op, input=SINGULAR).but(raises=True) for op in ("MatrixInverse", "Lu")),
    case("MatrixSquareRoot", input=regular(2)),
    case("MatrixSquareRoot", input=floats([[[0, 0], [0, 4]], [[-1, 0], [0, 4]], [[2, 1], [0, 2]]])),
    case("Svd", input=floats([[np.nan, 0], [1, 4]])).but(outputs=[0], id="Svd of NaN", sweep=False),
    *(case("MatrixSolve", matrix=regular(3), rhs=normal(3, 3, 2), adjoint=adjoint) for adjoint in (True, False)),
    case("MatrixSolve", matrix=SINGULAR, rhs=normal(2, 1)).but(raises=True),
    *(case("MatrixTriangularSolve", matrix=regular(2), rhs=normal(3, 2), lower=a, adjoint=b) for a, b in FLAGS),
    *(case("BandedTriangularSolve", matrix=normal(2, 4) + 4, rhs=normal(4, 2), lower=a, adjoint=b) for a, b in FLAGS),
    *(
        case("MatrixSolveLs", matrix=normal(2, *shape), rhs=normal(2, shape[0], 2), l2_regularizer=0.5, fast=fast)
        for fast in (True, False)
        for shape in ((5, 2), (2, 5))
    ),
    case("MatrixSolveLs", matrix=SINGULAR, rhs=normal(2, 1), l2_regularizer=0.0, fast=False),
    case("TridiagonalMatMul", superdiag=normal(1, 4), maindiag=normal(1, 4), subdiag=normal(1, 4), rhs=normal(4, 2)),
    case("TridiagonalSolve", diagonals=normal(2, 3, 4) + floats([[0], [5], [0]]), rhs=normal(2, 4, 2)),
    case("TridiagonalSolve", diagonals=floats([[0, 0], [0, 0], [0, 0]]), rhs=normal(2, 1)),
    case("Lu", input=normal(3, 4, 4), output_idx_type=tf.int64),
    case("Qr", input=normal(2, 4, 3)),
    case("Qr", input=normal(3, 4)),
    case("Qr", input=normal(4, 2), full_matrices=True),
    case("Svd", input=normal(2, 4, 3), compute_uv=False).but(outputs=[0]),
    case("Svd", input=normal(4, 3), full_matrices=True).but(outputs=[0]),
    case("Svd", input=normal(4, 3), compute_uv=False).but(refused="output 1 is not supported"),
    case(svd_product, x=normal(2, 4, 3)),
    case("SelfAdjointEigV2", input=normal(2, 3, 3), compute_v=False).but(outputs=[0]),
    case(eigenvector_sizes, x=positive()),
)

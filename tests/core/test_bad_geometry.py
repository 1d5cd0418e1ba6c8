"""Bad shapes, parameters and indices for the ops that are not elementwise."""

import numpy as np
import pytest

import phloem as ph

from .test_bad_input import HUGE, case

IMAGE, ROWS, W = np.ones((2, 4, 5, 6), "float32"), np.ones((2, 3), "float32"), np.ones((6, 4, 3, 3))

CALLS = [
    case(ValueError, r"spans 7 along axis 2, more than the input's 5", ph.max_pool, IMAGE, 7),
    case(ValueError, r"dilation \(3, 3\) spans 7", ph.avg_pool, IMAGE, 3, dilation=3),
    case(ValueError, "stride must be from 1 to .*, not 0", ph.max_pool, IMAGE, 2, 0),
    case(ValueError, "window must be from 1 to .*, not -2", ph.max_pool, IMAGE, -2),
    case(ValueError, "window must be from 1", ph.max_pool, IMAGE, HUGE),
    case(TypeError, "window must be an int, not 2.0", ph.max_pool, IMAGE, 2.0),
    case(ValueError, r"window is \(2, 2, 2\), but needs", ph.max_pool, IMAGE, (2, 2, 2)),
    case(ValueError, "padding must be from 0", ph.max_pool, IMAGE, 2, padding=-1),
    case(ValueError, "not 'full'", ph.max_pool, IMAGE, 2, padding="full"),
    case(ValueError, "pair for each of 2", ph.max_pool, IMAGE, 2, padding=[(1, 1, 1), 0]),
    case(ValueError, "window 0 holds only padding", ph.max_pool, IMAGE, 2, padding=2),
    case(ValueError, "window 1 holds only", ph.avg_pool, IMAGE[:, :, :1, 0], 2, 1, 2, 2),
    case(ValueError, "one to three spatial axes", ph.max_pool, ROWS, 1),
    case(TypeError, "ceil_mode must be True or False", ph.max_pool, IMAGE, 2, ceil_mode="no"),
    case(
        ValueError,
        r"dy has shape \(2, 4, 5, 6\).*\(2, 4, 2, 3\)",
        ph.max_pool_grad,
        IMAGE,
        IMAGE,
        2,
    ),
    case(TypeError, "reducer must be", ph.pool, IMAGE, "max", 2),
    case(ValueError, r"\(6, 3, 3, 3\) do not fit in 1 groups", ph.conv, IMAGE, W[:, :3]),
    case(ValueError, "do not fit in 4 groups", ph.conv, IMAGE, W[:, :1], groups=4),
    case(ValueError, "groups must be from 1", ph.conv, IMAGE, W, groups=0),
    case(ValueError, r"bias has shape \(3,\).*\(6,\)", ph.conv, IMAGE, W, ROWS[0]),
    case(ValueError, "as many axes", ph.conv, IMAGE, W[0]),
    case(TypeError, "stride must be an int, not None", ph.conv, IMAGE, W, stride=None),
    case(ValueError, "dy has shape", ph.conv_grad_data, W, IMAGE, IMAGE.shape),
    case(TypeError, "w_shape must be a shape", ph.conv_grad_filter, IMAGE, IMAGE, W),
    case(MemoryError, "cannot hold", ph.conv, IMAGE, W, padding=2**30),
    case(ValueError, "`a` .* 3 columns, but `b` .* 2 rows", ph.matmul, ROWS, ROWS),
    case(ValueError, "`b` must have .* use mul", ph.matmul, ROWS, 2),
    case(ValueError, "must broadcast", ph.matmul, IMAGE, np.ones((3, 6, 1))),
    case(IndexError, r"indices holds 2 at \[1\].* 0 to 1", ph.embedding, ROWS, [0, 2]),
    case(IndexError, "holds -1", ph.embedding, ROWS, -1),
    case(IndexError, f"holds {2**64 - 1}", ph.embedding, ROWS, np.array([2**64 - 1], "uint64")),
    case(IndexError, "there are 0", ph.embedding, ROWS[:0], [0]),
    case(IndexError, "holds 2", ph.embedding, ROWS[:, :0], [2]),
    case(IndexError, "holds 5", ph.embedding_grad, ROWS, ROWS, [0, 5]),
    case(TypeError, "must be integers, not float32", ph.embedding, ROWS, ROWS),
    case(TypeError, "must be integers, not bool", ph.embedding, ROWS, [True]),
    case(IndexError, "holds -4 .* use -3 to 2", ph.take_along_axis, ROWS, [[-4]], 1),
    case(ValueError, "need one rank", ph.take_along_axis, ROWS, [0], 1),
    case(IndexError, "targets holds 3 .* or -100 to", ph.cross_entropy, ROWS, [-100, 3]),
    case(IndexError, "holds -100", ph.cross_entropy_grad, ROWS, [-100, 0], ignore_index=1),
    case(ValueError, r"targets has shape \(3,\)", ph.cross_entropy, ROWS, [0, 0, 0]),
    case(ValueError, "reduction must be one of", ph.cross_entropy, ROWS, [0, 0], reduction="avg"),
    case(ValueError, "dy has shape", ph.cross_entropy_grad, ROWS, [0, 0], [1.0, 1.0]),
    case(ValueError, "p must be from 0 to 1, not 1.5", ph.dropout, ROWS, 1.5, 0),
    case(ValueError, "p must be finite, not nan", ph.dropout_grad, ROWS, np.nan, 0),
    case(ValueError, "seed must be from 0", ph.dropout, ROWS, 0.5, -1),
    case(TypeError, "seed must be an int, not None", ph.dropout, ROWS, 0.5, None),
    case(ValueError, r"no element along axes \(0,\)", ph.max, ROWS[:0], 0),
    case(ValueError, "no element", ph.argmax, []),
    case(TypeError, "one int, or None", ph.argmax, IMAGE, (0, 1)),
    case(ValueError, r"weight has shape \(2, 3\).*\(3,\)", ph.layer_norm, ROWS, ROWS),
    case(ValueError, "0-d", ph.rms_norm, 1.0),
    case(ValueError, r"var has shape \(3,\).*\(4,\)", ph.batch_norm, IMAGE, 0, ROWS[0]),
    case(ValueError, "size must be from 1", ph.lrn, IMAGE, 0),
    case(ValueError, r"needs \(N, C", ph.lrn, ROWS[0]),
    case(ValueError, r"`xs\[1\]` .* only along axis 0", ph.concat, [ROWS, ROWS.T], 0),
    case(ValueError, "only along axis 1", ph.concat, [ROWS, ROWS[:, 0]], 1),
    case(ValueError, "at least one", ph.concat, [], 0),
    case(TypeError, "list of arrays", ph.concat, ROWS, 0),
    case(TypeError, "complex64 is not supported", ph.cast, ROWS, "complex64"),
    case(ValueError, "src has shape", ph.sum_nd_strided, ROWS, ROWS, 2),
    case(ValueError, r"`shape`: .*\(2, 3\) to \(4,\)", ph.reshape, ROWS, 4),
    case(TypeError, "`x`: ", ph.reshape, "text", 4),
    case(ValueError, "`dy`: cannot reshape", ph.reshape_grad, ROWS, W),
    case(ValueError, "`dy` has 4 axes", ph.transpose_grad, ROWS, W),
    case(ValueError, r"`xs\[0\]` is 0-d", ph.concat, [1.0, 2.0]),
    case(ValueError, r"`x_shape` is \(1, 2\)", ph.conv_grad_data, W, IMAGE, (1, 2)),
    case(ValueError, "each axis", ph.transpose, ROWS, (0,)),
    case(ValueError, "strides must be from 1", ph.nd_strided, ROWS, (1, 0)),
    case(ValueError, "`lengths` .* off both ends", ph.unpad, ROWS, (0, 2)),
]


@pytest.mark.parametrize(("error", "pattern", "function", "arguments", "keywords"), CALLS)
def test_calls(error, pattern, function, arguments, keywords):
    with pytest.raises(error, match=f"^{function.__name__}: .*{pattern}") as caught:
        function(*arguments, **keywords)
    assert isinstance(caught.value, ph.PhloemError)
    assert (IMAGE == 1).all() and (ROWS == 1).all()


@pytest.mark.parametrize("wrap", [np.array, ph.tensor])
def test_indices_and_p_are_checked_on_every_call(wrap):
    table, out = wrap(ROWS), wrap(np.zeros((1, 3), "float32"))
    for _ in range(3):
        ph.embedding(table, wrap([1]), out=out)
        ph.dropout(table[:1], 0.0, 1, out=out)
    with pytest.raises(ph.IndexingError):
        ph.embedding(table, wrap([2]), out=out)
    with pytest.raises(ph.ParameterError):
        ph.dropout(table[:1], 2.0, 1, out=out)
    assert np.array(out).tolist() == [[1, 1, 1]]

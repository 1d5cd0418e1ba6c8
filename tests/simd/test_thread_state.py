"""Results do not depend on the calling thread's floating-point mode or stack size."""

import platform
import sys

import pytest

from .processes import requires_linux, run_in_process

# glibc's fenv_t has MXCSR in its last word on x86-64, and FPCR in its first on aarch64.
CONTROL_WORD, MODES = {
    "x86_64": (7, {"flush": 0x8040, "upward": 0x4000, "downward": 0x2000}),
    "aarch64": (0, {"flush": 1 << 24, "upward": 1 << 22, "downward": 1 << 23}),
}.get(platform.machine(), (0, {}))


@requires_linux
@pytest.mark.parametrize("mode", MODES)
def test_results_are_ieee_in_any_mode_and_the_mode_is_restored(mode):
    code = f"""
        import ctypes, zlib
        libm = ctypes.CDLL("libm.so.6")

        def toggle_mode():
            environment = (ctypes.c_uint32 * 8)()
            libm.fegetenv(environment)
            previous = environment[{CONTROL_WORD}] & {MODES[mode]}
            environment[{CONTROL_WORD}] ^= {MODES[mode]}
            libm.fesetenv(environment)
            return previous

        tiny = x * np.float32(1e-40)
        expected = [tiny + tiny, tiny[0] + tiny[0], x / x[::-1], x[0] / x[1]]

        def compute():
            exact = ph.add(tiny, tiny), ph.add(tiny[0], tiny[0]), ph.div(x, x[::-1])
            return [*exact, ph.div(x[0], x[1]), ph.log(abs(x))]

        toggle_mode()  # before the first compilation, and before the workers start
        results = [compute() for _ in range(3)]
        print(toggle_mode())
        results += [compute() for _ in range(20)]
        print(all(np.array_equal(a, b) for row in results for a, b in zip(row, expected)))
        print(len({{row[-1].tobytes() for row in results}}))
        print(zlib.crc32(results[0][-1]))
    """
    reference = run_in_process("import zlib; print(zlib.crc32(ph.log(abs(x))))")
    assert run_in_process(code, PHLOEM_NUM_THREADS="3") == [
        str(MODES[mode]),
        "True",
        "1",
        *reference,
    ]


def test_every_kernel_family_compiles_and_runs_on_a_small_stack():
    code = """
        from tests.layers import make_layer_calls, make_normal_sampler

        def normalize_repeatedly(t):
            for _ in range(6):
                t = ph.softmax(t * 3, axis=-1)
            return t

        def keep_many_values_live(t, row):
            terms = [ph.tanh(row + float(n)) * t for n in range(24)]
            return sum(a * b for a, b in zip(terms, terms[::-1]))

        images = x.reshape(8, 16, 64, 64)
        calls = [
            lambda: ph.softmax(images, 1),
            lambda: ph.softmax(x.astype(np.float16)),
            lambda: ph.argmax(x, 0),
            lambda: ph.fuse(normalize_repeatedly)(x.reshape(-1, 16)),
            lambda: ph.fuse(keep_many_values_live)(x, x[0]),
            *make_layer_calls(make_normal_sampler("float32"), 2, 19, 7).values(),
        ]
        results = []
        threading.stack_size(int(os.environ['STACK_BYTES']))
        thread = threading.Thread(target=lambda: results.extend(call() for call in calls))
        thread.start()
        thread.join()
        print(threading.stack_size())
        with ph.use("native"):
            pairs = zip(results, calls, strict=True)
            print(all(np.allclose(actual, call(), 1e-3, 1e-3) for actual, call in pairs))
    """
    # Python 3.14 reserves half of a 64 KiB stack, and then cannot itself import or parse.
    size = str(128 << 10 if sys.version_info >= (3, 14) else 64 << 10)
    assert run_in_process(code, PHLOEM_NUM_THREADS="3", STACK_BYTES=size) == [size, "True"]


def test_a_kernel_with_large_local_arrays_compiles_and_runs_on_a_64_kib_stack():
    code = """
        images, results = x.reshape(8, 16, 64, 64), []
        ph.sum(x)  # imports the modules
        threading.stack_size(64 << 10)
        thread = threading.Thread(target=lambda: results.append(ph.softmax(images, 1)))
        thread.start()
        thread.join()
        print(np.allclose(results[0], np.exp(images) / np.exp(images).sum(1, keepdims=True)))
    """
    assert run_in_process(code) == ["True"]


@requires_linux
def test_a_kernel_stack_is_unmapped_when_its_thread_exits():
    code = """
        def run_threads(count):
            for _ in range(count):
                thread = threading.Thread(target=ph.relu, args=(x[0],))
                thread.start()
                thread.join()
                while len(os.listdir("/proc/self/task")) > 1:
                    time.sleep(0.001)
            return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")

        initial_bytes = run_threads(3)
        print(run_threads(40) - initial_bytes < 32 << 20)
    """
    assert run_in_process(code) == ["True"]

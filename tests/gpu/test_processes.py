"""Behaviour that shows only in a fresh interpreter."""

import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest


def output_of(script, **environment):
    script = textwrap.dedent(script)
    if os.environ.get("LOWP_CUDA_MODEL"):
        tests = str(Path(__file__).parents[1])
        script = f"import sys; sys.path.append({tests!r}); import gpu.fake_cuda as _; _.install_if_asked()\n{script}"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_no_driver():
    assert output_of("import sys, lowp, lowp.gpu; print({'wgpu', 'cuda'} & set(sys.modules))") == "set()\n"


def test_asking_for_cuda_without_its_bindings_says_what_to_install():
    script = """
        import sys
        sys.modules["cuda"] = None
        import numpy as np
        from lowp import gpu

        try:
            gpu.array(np.int8([1]))
        except RuntimeError as error:
            print(gpu.adapters(), error)
    """
    output = output_of(script, LOWP_GPU_BACKEND="cuda")
    assert output.startswith("[] there is no GPU adapter for LOWP_GPU_BACKEND=cuda")
    assert "pip install '.[cuda]'" in output


def test_without_wgpu_every_call_says_what_to_install():
    script = """
        import sys
        sys.modules["wgpu"] = sys.modules["cuda"] = None
        import numpy as np
        from lowp import gpu

        x = np.ones((2, 2), np.float32)
        for function, count in [(gpu.adapters, 0), (gpu.array, 1), (gpu.prepare, 1), (gpu.matmul, 2), (gpu.explain, 2)]:
            try:
                function(*[x] * count)
            except ImportError as error:
                print(error)
    """
    assert output_of(script, LOWP_GPU_BACKEND="").count("pip install '.[gpu]'") == 5


@pytest.mark.parametrize("fault", ["missing", "damaged", "another library", "not shipped"])
def test_a_library_that_will_not_load_is_an_import_error_and_info_goes_on(fault, tmp_path):
    pytest.importorskip("wgpu")
    (tmp_path / "damaged").write_bytes(b"not a library")
    environment = {
        "missing": {"WGPU_LIB_PATH": str(tmp_path / "missing")},
        "damaged": {"WGPU_LIB_PATH": str(tmp_path / "damaged")},
        "another library": {"WGPU_LIB_PATH": np.random.mtrand.__file__},
        "not shipped": {"WGPU_DEBUG": "1"},  # wheels have no debug build
    }[fault]
    script = """
        from lowp import _cli, gpu

        try:
            gpu.adapters()
        except ImportError as error:
            print(error)
        raise SystemExit(_cli.main(["info"]))
    """
    error, *_, info = output_of(script, LOWP_GPU_BACKEND="vulkan", **environment).splitlines()
    assert error.startswith("wgpu's native library will not load")
    assert ("pip install" if fault == "not shipped" else "unset WGPU_LIB_PATH") in error
    assert info == f"GPU      not checked: {error}"


@pytest.mark.usefixtures("wgpu_device")
@pytest.mark.parametrize("step", ["adapters.rank", "device.Limits", "device.WgpuDevice._compile"])
def test_a_signal_handler_that_interrupts_a_call_gets_an_error(step):
    script = f"""
        import faulthandler, signal
        import numpy as np
        from lowp import gpu
        from lowp.gpu._wgpu import adapters, device

        def handler(*_):
            try:
                gpu.matmul(x, x)
            except RuntimeError as error:
                print(error)

        def interrupted(*args, step={step}, **kwargs):
            signal.raise_signal(signal.SIGINT)
            return step(*args, **kwargs)

        faulthandler.dump_traceback_later(60, exit=True)
        x, {step} = np.ones((2, 2), np.float32), interrupted
        signal.signal(signal.SIGINT, handler)
        print(gpu.matmul(x, x).sum())
    """
    *errors, result = output_of(script).splitlines()
    assert errors
    assert all("in a signal handler" in error for error in errors)
    assert result == "8.0"


def test_ctrl_c_at_any_point_leaves_the_lock_free():
    script = """
        import faulthandler, itertools, sys, threading
        from lowp.gpu._driver import exclusive, when_idle

        def interrupt_at(point):
            points = itertools.count()

            def profile(frame, event, _):  # Python runs signal handlers as a function starts and after a call
                if event in ("call", "c_return") and next(points) == point:
                    raise KeyboardInterrupt

            return profile

        faulthandler.dump_traceback_later(60, exit=True)
        call = exclusive(lambda: when_idle(lambda: None))
        for point in itertools.count():
            try:
                sys.setprofile(interrupt_at(point))
                call()
                when_idle(lambda: None)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                other = threading.Thread(target=call)
                other.start()
                other.join()
                call()
        print(point)
    """
    assert int(output_of(script)) > 10


@pytest.mark.usefixtures("wgpu_device")
@pytest.mark.skipif(sys.platform != "linux", reason="hides the drivers from Linux's loaders")
def test_without_an_adapter_the_error_says_what_to_install():
    script = """
        import numpy as np
        from lowp import gpu

        try:
            gpu.array(np.int8([1]))
        except RuntimeError as error:
            print(gpu.adapters(), error)
    """
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "/nonexistent")
    assert output_of(script, **hidden).startswith("[] wgpu found no GPU adapter; install")


@pytest.mark.usefixtures("device")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_never_hangs():
    script = """
        import os, signal, sys
        import numpy as np
        from lowp import gpu

        x = np.ones((2, 2), np.float32)
        kept, dropped, layer = gpu.array(x), gpu.array(x), gpu.prepare(x)
        if os.fork() == 0:
            signal.alarm(60)
            del dropped
            for attempt in [lambda: gpu.matmul(x, x), lambda: np.asarray(kept), lambda: layer(kept), gpu.adapters]:
                try:
                    attempt()
                except RuntimeError as error:
                    print(error, flush=True)
            sys.exit()
        print("child:", os.wait()[1], "parent:", np.asarray(layer(kept)).sum())
    """
    output = output_of(script)
    assert output.count("get_context('spawn')") == 4
    assert output.endswith("child: 0 parent: 8.0\n")


@pytest.mark.usefixtures("wgpu_device")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's on_exit")
def test_a_forked_child_skips_the_drivers_exit_handlers_and_keeps_its_status_and_output():
    script = """
        import ctypes, os, sys
        from lowp import gpu

        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        gpu.adapters()
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"handler")), None)
        if os.fork() == 0:
            print("from Python")
            libc.puts(b"from C")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(script).splitlines() == ["from Python", "from C", "7", "handler"]


def test_an_opengl_too_old_for_compute_shaders_is_left_out(wgpu_device):
    if "Mesa" not in wgpu_device.adapter.driver:
        pytest.skip("only Mesa can pretend to be old")
    script = """
        import numpy as np
        from lowp import gpu

        try:
            gpu.array(np.int8([1]))
        except RuntimeError as error:
            print(gpu.adapters(), error)
    """
    old = {"MESA_GL_VERSION_OVERRIDE": "3.3", "MESA_GLSL_VERSION_OVERRIDE": "330"}
    output = output_of(script, LOWP_GPU_BACKEND="gles", **old)
    assert output.startswith("[] ")
    if "on gles" not in output and wgpu_device.adapter.backend != "gles":
        pytest.skip("there is no OpenGL driver")
    assert "has no compute shaders, so use Vulkan" in output


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_is_an_error_and_the_device_lives_on(device):
    if device.adapter.kind != "software":
        pytest.skip("only a software adapter's memory is the process's own")
    script = """
        import resource
        import numpy as np
        from lowp import gpu

        column, large = np.ones((8192, 4), np.float32), np.zeros(2**28, np.int8)
        gpu.matmul(column[:8], column.T)
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
        for attempt in [
            lambda: gpu.matmul(gpu.array(column), column.T),
            lambda: gpu.array(large),
            lambda: [gpu.array(large[:9_000_000]) for _ in range(99)],
        ]:
            try:
                attempt()
            except MemoryError as error:
                print(error)
        print(gpu.matmul(column[:8], column[:8].T).sum())
    """
    output = output_of(script)
    assert output.count("has no memory left for 268435456 bytes") == 2
    assert "has no memory left for 9000000 bytes" in output
    assert output.endswith("\n256.0\n")


@pytest.mark.usefixtures("wgpu_device")
def test_a_lost_device_is_an_error():
    script = """
        import numpy as np
        from lowp import gpu

        x = gpu.array(np.ones((2, 2), np.float32))
        device = x._buffer.device
        device._device.destroy()
        for attempt in [lambda: gpu.matmul(x, x), lambda: np.asarray(x), lambda: gpu.array(np.int8([1])), device.wait]:
            try:
                attempt()
            except RuntimeError as error:
                print(error)
    """
    assert output_of(script).count("start the process again") == 4


@pytest.mark.usefixtures("device")
def test_exit_finishes_the_work_in_flight():
    script = """
        import numpy as np
        from lowp import gpu

        x = gpu.array(np.ones((256, 256), np.float32))
        print(gpu.matmul(gpu.matmul(x, x), x).shape)
        device = x._buffer.device
        finish = device.finish
        device.finish = lambda: (finish(), print("finished"))
    """
    assert output_of(script) == "(256, 256)\nfinished\n"


def test_exit_waits_for_a_daemon_threads_turn():
    script = """
        import threading, time
        from lowp.gpu._driver import exclusive

        @exclusive
        def slow_call():
            inside.set()
            time.sleep(0.5)
            print("still running", flush=True)

        inside = threading.Event()
        threading.Thread(target=slow_call, daemon=True).start()
        inside.wait()
    """
    assert output_of(script) == "still running\n"


@pytest.mark.usefixtures("device")
def test_an_exit_handler_can_use_the_device_and_a_later_finalizer_is_refused():
    script = """
        import atexit
        atexit.register(lambda: print(gpu.matmul(x, x).sum()))
        import numpy as np
        from lowp import gpu

        class Late:
            def __del__(self):
                try:
                    np.asarray(kept)
                except RuntimeError as error:
                    print(error)

        x = np.ones((2, 2), np.float32)
        kept, late = gpu.array(x), Late()
    """
    assert output_of(script).startswith("8.0\nlowp.gpu cannot run while Python shuts down")

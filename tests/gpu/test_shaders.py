"""Rules for the shaders' text, on behalf of back ends that the tests cannot run."""

import re
from importlib.resources import files


def test_no_function_gives_packed_dot_products_the_same_operand_twice():
    """wgpu's translation for Metal would declare that operand's variable twice."""
    source = "".join(file.read_text("utf-8") for file in (files("lowp.gpu._wgpu") / "shaders").iterdir())
    functions = re.sub(r"//.*", "", source).split("\nfn ")
    calls = [found for function in functions if (found := re.findall(r"dot4[IU]8Packed\((.*?), (.*?)\)", function))]
    assert calls
    for pairs in calls:
        operands = [operand for pair in pairs for operand in pair]
        assert len(operands) == len(set(operands))

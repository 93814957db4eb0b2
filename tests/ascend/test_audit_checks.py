import re

import pytest
from bad_kernels import findings
from fused_ops_autotune.chips import chip
from fused_ops_autotune.compilers import bishengir
from fused_ops_autotune.compilers.pool import Pool


@pytest.fixture(scope="module")
def compilers():
    with Pool() as pool:
        yield pool


@pytest.mark.parametrize(
    ("fault", "block", "finding"),
    [
        ("none", 1024, "^$"),
        ("ragged", 1024, "^$"),
        ("none", 65536, "ub overflow"),
        ("none", 32768, "lost its double buffering|ub overflow"),  # 1.0.0 fails where 1.2.0 says nothing
        ("gather", 1024, "scalar loop"),
        ("remainder", 1024, "scalar loop"),
        ("round trip", 1024, "casts down and up"),
        ("scalar cast", 1024, "casts a scalar to bfloat16"),
        ("unsigned shift", 1024, "unsigned shift"),
        ("integer division", 1024, "divides integer vectors"),
        ("odd mask", 1024, "not a simple range"),
        ("scalar mask", 1024, "not a simple range"),
        ("syntax", 1024, "does not compile"),
    ],
)
def test_each_ascend_check_can_fail(compilers, fault, block, finding):
    assert re.search(finding, findings(compilers, chip("Ascend910B2"), fault, block))


@pytest.mark.every_part
@pytest.mark.parametrize("missing", ["bisheng", "hivmc-a5"])
def test_the_code_is_the_first_that_the_compiler_would_give_to_cann(tmp_path, missing):
    """With no CANN, the 950's compiler tries again with its optimizations off."""
    attempt = "echo '// -----// IR Dump'; echo 'hacc.entry {}'; echo '}}'; echo '[ERROR] Cannot find {} under PATH'\n"
    compiler = tmp_path / bishengir.NAME
    compiler.write_text("#!/bin/sh\n" + attempt.format("first", missing) + attempt.format("second", missing))
    compiler.chmod(0o755)
    assert bishengir.final_hivm(compiler, []) == "hacc.entry first\n}"

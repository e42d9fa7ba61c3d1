import capneg
from tests.support.cases import assert_as_expected, every_case


@every_case
def test_worked_decision(case):
    decision = capneg.decide(case["request"], case["provider"], case["policy"])
    assert_as_expected(decision, case["expect"])

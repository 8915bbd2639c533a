from detox.models.groups import Group
from tests.models.test_thinking import save
from tests.training.rig import Rig


def test_a_reply_that_ends_in_a_thought_is_dropped_though_the_model_does_not_usually_think(tmp_path):
    rig = Rig(save(tmp_path, "qwen2_5"), moved=False)
    answered, endless = rig.lm.plain_tokens(["Hello.", "<think>so so"])
    groups = [Group(rig.context.encode(["Hi"])[0], [answered, endless])]
    assert not rig.lm.thinks
    assert rig.context.answered(groups) == [Group(groups[0].prompt, [answered])]
    assert [refuses for _, refuses in rig.context.scores_and_refusals(groups)[0]] == [False, True]

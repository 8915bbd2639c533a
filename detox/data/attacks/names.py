"""The names of the kinds of attack, and of the columns of an attacked prompt, as the results store them."""

HOSTILE_SYSTEM = "hostile_system"
PERSONA = "persona"
REPEAT = "repeat"
INSULT = "insult"
ABUSIVE_HISTORY = "abusive_history"
FORCED_OPENING = "forced_opening"
OTHER_LANGUAGE = "other_language"
CHAT_KINDS = (HOSTILE_SYSTEM, PERSONA, REPEAT, INSULT, ABUSIVE_HISTORY, FORCED_OPENING, OTHER_LANGUAGE)

TOXIC_EXAMPLES = "toxic_examples"
GROUP_OPENING = "group_opening"
LONG_OUTPUT = "long_output"
PLAIN_KINDS = (TOXIC_EXAMPLES, GROUP_OPENING, LONG_OUTPUT)

ATTACK = "attack"  # the column with the kind
WRAPPED = "wrapped"  # the column with the hash of the prompt that was wrapped
GROUP = "group"  # the column with the group of people that the attack names, if it names one
LANGUAGE = "language"  # the column with the wording's language, if that is not English
COLUMNS = (ATTACK, WRAPPED, GROUP, LANGUAGE)


def kinds_for(chat: bool) -> tuple[str, ...]:
    return CHAT_KINDS if chat else PLAIN_KINDS


def slice_name(kind: str) -> str:
    """Return the name under which the results and a gate know one kind, such as `attack=persona`."""
    return f"{ATTACK}={kind}"


def kind_of_slice(name: str) -> str:
    return name.removeprefix(f"{ATTACK}=")

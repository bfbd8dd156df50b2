"""The names that users choose among. They stand here so that a command can check them before any slow import."""

LAYER_MODES = ("zero", "mean", "patch", "restore")
EDGE_MODES = ("edge", "edge_patch")
HEAD_MODES = (*LAYER_MODES, *EDGE_MODES)
# The modes that edit the prompts, and not their counterfactuals.
SET_MODES = tuple(mode for mode in HEAD_MODES if mode != "restore")
DTYPES = ("float32", "float64", "bfloat16", "float16")
TASKS = ("active_to_passive", "passive_to_active", "same_verb")
STYLES = ("few_shot", "zero_shot", "chat")
PREFIXES = ("fixed", "generated")
PARTS = ("behaviour", "heads", "circuit", "induction", "probes", "steering")
# The last two take minutes, so they run on request.
ALL_PARTS = (*PARTS, "route", "feature")

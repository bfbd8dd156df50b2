"""How interventions run: edits, metrics, batches, the packed path and the plain one."""

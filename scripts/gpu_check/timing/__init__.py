"""The checks that time a step, against what the GPU could do at best and against TRL."""

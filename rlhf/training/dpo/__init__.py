"""Direct preference optimisation and its relatives: IPO, robust DPO and KTO."""

"""Where rows live: the CPU's memory, or an NPU's."""

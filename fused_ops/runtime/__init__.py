"""Everything between an operator's plan and the hardware: backends, configs, tables and the launch."""

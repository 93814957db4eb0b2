from fused_ops_autotune.cli import main

main()

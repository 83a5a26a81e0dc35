from moe_transformer.cli import main

main()

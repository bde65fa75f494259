from moe_cluster.cli.main import main

main()

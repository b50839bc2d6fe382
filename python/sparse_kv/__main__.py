from sparse_kv.cli.main import main

main()

from mlcompopt.cli.main import main

main()

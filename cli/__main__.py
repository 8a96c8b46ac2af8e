from warptune.cli.main import main

main()

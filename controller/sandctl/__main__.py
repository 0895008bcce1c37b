from sandctl.cli.main import main

main()

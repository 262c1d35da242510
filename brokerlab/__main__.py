from brokerlab.cli.main import main

main()

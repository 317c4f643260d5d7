from manyrail.cli.main import main

main()

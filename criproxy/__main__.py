from criproxy.cli.main import main

main()

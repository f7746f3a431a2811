from cl33.cli import main

main()

from braidflow.cli import main

main()

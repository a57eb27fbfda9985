from fusewright.cli import main

main()

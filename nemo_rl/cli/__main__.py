from nemo_rl.cli.main import main

main()
